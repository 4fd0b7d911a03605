from jaxlm.inference.scoring import score_next as score_next

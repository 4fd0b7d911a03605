from jaxlm.inference.text_scoring import Learnt as Learnt
from jaxlm.inference.text_scoring import score_with_unknown_words as score_with_unknown_words

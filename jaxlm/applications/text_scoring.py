from jaxlm.inference.text_scoring import *  # noqa: F403

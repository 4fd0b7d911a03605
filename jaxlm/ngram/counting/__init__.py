"""Count the n-grams of a stream: at once, in chunks, or on many devices."""

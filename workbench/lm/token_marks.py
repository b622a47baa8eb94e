"""The high bits of a packed token, by which rows of several documents still travel as one int32 array."""

STARTS = 1 << 30  # the token is the first of its document
UNSCORED = 1 << 29  # predicting the token does not count in the loss
ID = UNSCORED - 1

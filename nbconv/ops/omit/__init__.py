"""`nan_policy="omit"`: an operator runs on the values and on their presence, and one result is divided by the other."""

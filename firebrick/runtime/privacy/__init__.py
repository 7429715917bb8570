"""The privacy budget of DP-SGD, and the record of how much of it a state has spent."""

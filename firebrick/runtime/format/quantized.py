"""The numbers that fix how a weight is quantized in groups. Stored bricks depend on them."""

GROUP = 32  # inputs that share a step, and a zero point
PANEL = 16  # outputs that lie side by side, which fill the widest vector
RUN = 4  # inputs of one output that lie together, as a dot instruction takes them
ZERO_UNIT = 16  # a zero point is stored in sixteenths
LARGEST = 127
LEAST_PEAK = 1e-30  # for a group of activations that are all zero

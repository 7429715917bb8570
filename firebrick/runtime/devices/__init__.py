"""The devices that a model can run on, and the choice among them."""

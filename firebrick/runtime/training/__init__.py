"""Training. Start at `step`, which has the stages of every step.

A call goes from `trainer`, the public interface, to `stepper`, which picks the kind of step:
`plain_step`, `backward_step` or `accumulated_step`. `dp_sgd` and `distributed` extend the stepper.
What an objective remembers between steps is in `objective_state`.
"""

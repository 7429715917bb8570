"""What `firebrick.scan` becomes under a trace: one op that carries its body with it."""

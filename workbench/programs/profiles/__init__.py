"""Reading a trace: the measured time of a program, beside the prediction."""

"""Estimates what faults will cost a job, by formula and by simulation, for `regrow plan`."""

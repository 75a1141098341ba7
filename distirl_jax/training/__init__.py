"""Running an update many times, for many seeds, and reporting on it."""

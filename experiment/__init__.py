"""--role all: the trainings, their predictions, and the report."""

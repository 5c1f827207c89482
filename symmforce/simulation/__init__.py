"""Running a potential."""

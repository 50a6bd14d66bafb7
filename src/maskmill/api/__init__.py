"""`maskmill.Study`: planning, running and reading a study from Python."""

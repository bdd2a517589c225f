"""Float64 references that results are checked against."""

"""Ray, for jobs that are larger than one machine."""

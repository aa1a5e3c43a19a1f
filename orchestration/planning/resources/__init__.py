"""Describes the hardware, and estimates each job's resources and duration."""

"""Schedules jobs and computes them, in this process or on Ray."""

"""Describes and builds classifiers, which run as backbone → neck → projection → head."""

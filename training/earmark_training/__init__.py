"""Trains the networks of an Earmark bundle."""

"""Turns a model's query into its history."""

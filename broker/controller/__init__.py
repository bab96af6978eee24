"""Answers requests that change topics and placement. The controller is the catalog's leader."""

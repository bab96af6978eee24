"""Broker settings."""

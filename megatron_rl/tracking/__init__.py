"""Metrics, warnings, comparisons and reports."""

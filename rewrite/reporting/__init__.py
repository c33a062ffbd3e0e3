"""Turning a rewritten model into the report's figures and its HTML page."""

"""Metrics, and the scoring that feeds them. Always in fp32."""

"""JSON Schemas: from Python types, within limits, lowered for llguidance, and validated. It knows no engine."""

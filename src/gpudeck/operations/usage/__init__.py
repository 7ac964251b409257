"""`gpudeck usage`: the bill, from Prometheus."""

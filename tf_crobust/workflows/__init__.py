"""The demo, the self-test, and the comparison before and after hardening."""

"""The instruments: `check` tests correctness, `trace` profiles, `bench` compares speeds and `plan` sizes a service."""

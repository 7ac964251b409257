"""The `pack` policy, which learns from recent pods what each kind of leftover is worth."""

"""A regular package, or the `tests` that flair installs beside TextAttack would hide this one."""

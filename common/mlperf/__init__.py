"""The benchmark: its log, its rules, its score and its submission package."""

"""Cases, paired timing and its statistics, isolation, and facts about the machine."""

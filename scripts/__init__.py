"""Long runs that write pages of the manual, and the fuzzer."""

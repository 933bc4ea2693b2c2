"""Every use of another library's private names. `tests/_compat` has a contract test for each."""

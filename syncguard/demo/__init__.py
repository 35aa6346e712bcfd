"""The programs that `syncguard demo` trains. Findings treat them as the user's code."""

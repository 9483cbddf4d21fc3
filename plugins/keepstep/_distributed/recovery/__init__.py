"""After a failure: freezes the ranks and drains their process groups, or aborts them."""

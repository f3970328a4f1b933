"""What a step can hold (nests, text, lists and dtypes), and the checks of arguments."""

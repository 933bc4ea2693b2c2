"""Other people's conventions, for the recipes that replace their scripts. Loads no backend."""

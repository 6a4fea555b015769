"""From titles and snippets to terms and vectors."""

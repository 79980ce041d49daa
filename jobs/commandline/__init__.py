"""Code that the command modules share: options, output and exit statuses."""

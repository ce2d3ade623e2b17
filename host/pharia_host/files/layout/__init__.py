"""From characters at their places on a page, in a PDF or a scan, to text in reading order."""

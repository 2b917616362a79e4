"""One class for each result, with its summary sentences, tables, data frames and chart specifications."""

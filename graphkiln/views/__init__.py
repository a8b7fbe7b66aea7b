"""Models and reports for people: a summary, a drawing of the graph, and a page of HTML."""

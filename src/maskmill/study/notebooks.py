"""The notebooks that analyse a study, in the report's order, with the files that each writes."""

NOTEBOOKS = {
    "figure1": ["figures/figure1.png", "figures/figure1.pdf"],
    "figure2": ["figures/figure2.png", "figures/figure2.pdf"],
    "table4": ["tables/table4.csv"],
}

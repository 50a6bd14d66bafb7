def receipt_of(wildcards):
    return paths.runs / wildcards.name / "receipt"


def group_receipt_of(wildcards):
    return paths.runs / wildcards.name / f"finetunes-{wildcards.job}"

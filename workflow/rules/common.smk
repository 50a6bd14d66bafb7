def receipt_of(wildcards):
    return places.runs / wildcards.name / "receipt"


def group_receipt_of(wildcards):
    return places.runs / wildcards.name / f"finetunes-{wildcards.job}"

"""The validator that tests give their brokers."""

from quorumlog import ValidationResult


def by_first_word(batch):
    for record in batch.records():
        match record.value.split()[0]:
            case b"skip":
                return ValidationResult.SKIP
            case b"error":
                return ValidationResult.error(f"{batch.topic} takes no {record.value.decode()}")
            case b"raise":
                raise ValueError("the check itself is broken")
            case b"forget":
                return None
    return ValidationResult.OK

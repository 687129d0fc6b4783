INSERT INTO actions (id, time, tenant, room, kind, target, outcome, reconciled, note, run)
VALUES ('spent/t/b8575c51b6512bdc6e0292462a0eb3ce', 1798698785.5, '', '', 'approval', '', 'spent', 0, '', '')

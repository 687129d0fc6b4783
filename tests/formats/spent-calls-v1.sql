INSERT INTO actions (id, time, tenant, room, kind, target, outcome, reconciled, note, run)
VALUES ('spent/t/904026e7cab720a37fd4a114cb88baaa', 1798698785.5, '', '', 'approval', '', 'spent', 0, '', '')

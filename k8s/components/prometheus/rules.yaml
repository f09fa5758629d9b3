# Without the Prometheus operator, use the contents of `spec` as a rule file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: funnelrank
spec:
  groups:
    # Each server of a cycle's `current` repeats the cycle's metrics.
    - name: funnelrank-cycle
      rules:
        # A period is decided when the next is complete, so a healthy cycle is up to two periods and a run behind.
        - alert: FunnelrankCycleLate
          expr: |
            time() - max by (job) (funnelrank_cycle_decided_timestamp_seconds)
            > 3 * max by (job) (funnelrank_cycle_period_seconds) + 3600
              + max by (job) (funnelrank_cycle_lag_seconds)
          labels: {severity: critical}
          annotations:
            summary: "The last period that the cycle of {{ $labels.job }} decided ended {{ $value | humanizeDuration }} ago."
            action: Read the scheduler's log, and the newest file in .attempts/ in the cycle's folder. Check that new logs arrive.

        - alert: FunnelrankCycleModelOld
          expr: |
            time() - max by (job) (funnelrank_cycle_served_timestamp_seconds)
            > clamp_min(5 * max by (job) (funnelrank_cycle_period_seconds), 86400)
              + max by (job) (funnelrank_cycle_lag_seconds)
          labels: {severity: warning}
          annotations:
            summary: "The model of {{ $labels.job }} has learnt nothing of the last {{ $value | humanizeDuration }}."
            action: Read the reasons for the last decisions on index.html in the cycle's folder.

        - alert: FunnelrankCyclePeriodSetAside
          expr: max by (job, task) (funnelrank_cycle_set_aside) > 0
          labels: {severity: warning}
          annotations:
            summary: "The cycle of {{ $labels.job }} has set a period aside for {{ $labels.task }}."
            action: Read the reason on index.html in the cycle's folder. If the period's logs are broken, write them again.

    - name: funnelrank
      rules:
        # These rules look back over hours, because a dead run has no metrics to scrape.
        - alert: FunnelrankRunStalled
          expr: |
            time() - max by (run) (max_over_time(funnelrank_last_step_timestamp_seconds[6h])) > 20 * 60
            unless
              max by (run) (max_over_time(funnelrank_end_timestamp_seconds[6h]))
              >= max by (run) (max_over_time(funnelrank_last_step_timestamp_seconds[6h]))
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }} has taken no step for 20 minutes, and has not ended."
            action: Read the newest file in the run's attempts/, or the cycle's .attempts/. If the pods are running but log nothing, delete a worker pod to restart the run.

        - alert: FunnelrankRestartLoop
          expr: |
            max by (run) (max_over_time(funnelrank_restarts_total[1h]))
            - min by (run) (min_over_time(funnelrank_restarts_total[1h])) >= 3
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }} has restarted {{ $value }} times in an hour."
            action: Look for OOMKilled pods, evictions and a bad node. Check the memory with `funnelrank plan`.

        - alert: FunnelrankCheckpointFailed
          expr: max by (run) (max_over_time(funnelrank_checkpoint_failures_total[30m])) > 0
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }} could not write a checkpoint."
            action: Fix the storage quota or permissions. The retry resumes from the previous checkpoint.

        - alert: FunnelrankCheckpointOld
          expr: time() - max by (run) (funnelrank_last_checkpoint_timestamp_seconds) > 3600
          for: 30m  # a run that resumes from an old checkpoint has time to write a new one
          labels: {severity: warning}
          annotations:
            summary: "The last checkpoint of {{ $labels.run }} is over an hour old."
            action: Lower checkpoint.every_minutes. If writing a checkpoint hangs, check the storage.

        - alert: FunnelrankWorkerStarved
          expr: sum by (run, rank) (rate(funnelrank_step_phase_seconds_sum{phase="data"}[5m])) > 0.3
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Worker {{ $labels.rank }} of {{ $labels.run }} waits for rows over 30% of the time."
            action: Raise launch.cpus_per_worker, write smaller row groups, or move the logs to storage nearer the cluster.

        # The slow worker is the one that never has to wait.
        - alert: FunnelrankWorkerStraggling
          expr: |
            sum by (run, rank) (rate(funnelrank_step_phase_seconds_sum{phase="exchange"}[5m]))
            < on (run) group_left ()
              (avg by (run) (rate(funnelrank_step_phase_seconds_sum{phase="exchange"}[5m])) > 0.2) / 4
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The other workers of {{ $labels.run }} wait for worker {{ $labels.rank }}."
            action: If that worker's lookups are slow, set embeddings.sharding=row_wise. Otherwise drain its node.

        - alert: FunnelrankStepsDropped
          expr: sum by (run) (increase(funnelrank_dropped_steps_total[15m])) > 0
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }} has dropped steps whose loss or gradient was not finite."
            action: Run `funnelrank check` on the data. Lower the learning rates, or set train.optimizer.clip_norm.

        # The rule looks back 30 minutes, because the last validation is exposed only briefly before the run ends.
        - alert: FunnelrankCalibrationAdrift
          expr: |
            max by (run, task) (last_over_time(funnelrank_validation_calibration_ratio[30m])) > 1.25
            or max by (run, task) (last_over_time(funnelrank_validation_calibration_ratio[30m])) < 0.8
          labels: {severity: warning}
          annotations:
            summary: "In {{ $labels.run }}, {{ $labels.task }} is predicted at {{ $value }} times its true mean."
            action: Do not release this model. Compare the label's rate in the training and the validation logs.

        # Compared with the last two days of all runs, since many features are always sparse.
        - alert: FunnelrankFeatureMissing
          expr: |
            avg by (run, feature) (funnelrank_feature_missing_ratio) > 0.99
            or avg by (run, feature) (funnelrank_feature_missing_ratio)
              > on (feature) group_left ()
                avg by (feature) (avg_over_time(funnelrank_feature_missing_ratio[2d] offset 1h)) + 0.3
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "In {{ $labels.run }}, {{ $labels.feature }} is missing from {{ $value | humanizePercentage }} of rows."
            action: Do not release this model. Fix the job that writes the column, and train the day again.

    # These rules assume one scrape job for all the servers of one model.
    - name: funnelrank-serving
      rules:
        - alert: FunnelrankServingDown
          expr: |
            max by (job) (max_over_time(funnelrank_serving_worker_starts_total[6h]))
            unless max by (job) (funnelrank_serving_bundle_info)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "No server of {{ $labels.job }} has a bundle loaded."
            action: Read a server's log. If it is waiting for a bundle, export one.

        - alert: FunnelrankServingBundleRefused
          expr: max by (job, reason) (funnelrank_serving_bundle_refused) > 0
          for: 5m  # a bundle that is being copied by hand is damaged until the copy ends
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.job }} has rejected its new bundle, which is {{ $labels.reason }}."
            action: Read a server's log. If its TMPDIR is full, give it more room. Otherwise export a good bundle before any server restarts.

        - alert: FunnelrankServingBundleOld
          expr: |
            max by (job) (funnelrank_serving_bundle_age_seconds) > 3 * 86400
            unless max by (job) (funnelrank_cycle_served_timestamp_seconds)  # which has its own alert
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.job }} serves a bundle that is over three days old."
            action: Check the job that trains and exports it.

        - alert: FunnelrankServingErrors
          expr: |
            sum by (job) (rate(funnelrank_serving_requests_total{code!="200"}[5m]))
            / sum by (job) (rate(funnelrank_serving_requests_total[5m])) > 0.01
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.job }} fails {{ $value | humanizePercentage }} of its requests."
            action: For 503, or for 499 (the caller gave up), add workers or replicas. For another 4xx, read the error in the caller's log.

        - alert: FunnelrankServingSlow
          expr: histogram_quantile(0.99, sum by (job, le) (rate(funnelrank_serving_request_seconds_bucket[5m]))) > 0.25
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "One request in 100 to {{ $labels.job }} takes over 250 ms."
            action: Add workers or replicas, or send fewer candidates.

        # This rule and the next four are for servers that have a state.
        - alert: FunnelrankServingFeedStopped
          expr: min by (job) (funnelrank_serving_newest_event_age_seconds{table="events"}) > 15 * 60
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "The newest event that {{ $labels.job }} knows is {{ $value | humanizeDuration }} old."
            action: Check the service that posts to /events. Until it is back, every counter fades, and new items stay unknown.

        - alert: FunnelrankServingEventsRefused
          expr: |
            sum by (job) (rate(funnelrank_serving_event_requests_total{code!="200"}[5m]))
            / sum by (job) (rate(funnelrank_serving_event_requests_total[5m])) > 0.01
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.job }} refuses {{ $value | humanizePercentage }} of the bodies that are posted to it."
            action: Read the error in the sender's log. For 503, check the store, or post fewer and larger bodies.

        - alert: FunnelrankServingStateOld
          expr: min by (job) (funnelrank_serving_state_age_seconds) > 3 * 86400
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.job }} serves a state that is over three days old."
            action: Check that `prepare` runs each day, and `state load` after it. A server's log says if it has refused a state.

        - alert: FunnelrankServingStoreDown
          expr: min by (job) (funnelrank_serving_store_up) == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "A server of {{ $labels.job }} cannot use its store."
            action: Read the error that its /readyz gives. If the store came back empty, run `funnelrank state load`.

        - alert: FunnelrankServingStoreSlow
          expr: |
            histogram_quantile(
              0.99, sum by (job, le) (rate(funnelrank_serving_store_seconds_bucket{operation="read"}[5m]))
            ) > 0.05
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "One read in 100 from the store of {{ $labels.job }} takes over 50 ms."
            action: Check the store's CPU, memory and disk, and the network to it. Post smaller bodies.

        - alert: FunnelrankServingFeatureMissing
          expr: |
            sum by (job, feature) (rate(funnelrank_serving_feature_missing_total[10m]))
            / sum by (job, feature) (rate(funnelrank_serving_feature_rows_total[10m]))
            > max by (job, feature) (funnelrank_serving_feature_training_missing_ratio) + 0.2
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.feature }} is missing from {{ $value | humanizePercentage }} of the candidates of {{ $labels.job }}."
            action: Fix the service that supplies the column.

        - alert: FunnelrankServingFeatureUnknown
          expr: |
            sum by (job, feature) (rate(funnelrank_serving_feature_unknown_total[10m]))
            / sum by (job, feature) (rate(funnelrank_serving_feature_values_total[10m]))
            > max by (job, feature) (funnelrank_serving_feature_training_unknown_ratio) + 0.2
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the values of {{ $labels.feature }} in {{ $labels.job }} are unknown."
            action: Check that requests spell the feature's values as the training logs do.

        # The mean rank cannot be the test: at any one time, a number such as the hour is far from its middle.
        - alert: FunnelrankServingNumberOutlying
          expr: |
            sum by (job, feature) (increase(funnelrank_serving_number_outlying_total[30m]))
            / (sum by (job, feature) (increase(funnelrank_serving_number_values_total[30m])) > 1000)
            > 0.2
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the values of {{ $labels.feature }} in {{ $labels.job }} lie far outside training's."
            action: Check that requests give the number in the unit of the training logs. If they do, train on newer logs.

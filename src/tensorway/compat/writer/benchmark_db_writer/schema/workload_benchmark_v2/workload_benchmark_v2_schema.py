from tensorway.runs import Run

WorkloadBenchmarkV2Schema = Run

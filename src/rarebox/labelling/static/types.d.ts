// What the server sends: see page_state.py. Boxes are xyxy pixels on the upright image.

type Xyxy = [number, number, number, number];
type Point = [number, number];

/** A label or, with a score, a proposal. */
interface Box {
  label: string;
  xyxy: Xyxy;
  score?: number;
  crowd?: boolean;
  difficult?: boolean;
}

interface Edit {
  image: string;
  add?: Box[];
  remove?: Box[];
  reject?: Box[];
  complete?: boolean;
}

interface ClassInfo {
  name: string;
  colour: [number, number, number];
  boxes: number;
  images: number;
  measured_images: number;
  proposed: number;
  correct: number;
  actual: number;
  precision: number | null;
  recall: number | null;
}

interface ImageState {
  id: string;
  name: string;
  split: string;
  size: Point;
  boxes: Box[];
  complete: boolean;
  problem: string | null;
  changed: boolean;
  isCurrent: boolean;
  proposals: Box[] | null;
}

interface ImageRow {
  id: string;
  name: string;
  status: "new" | "started" | "complete" | "problem";
  boxes: number;
  classes: string[];
}

interface Crop {
  image: string;
  name: string;
  box: Box;
}

interface TrainedModel {
  name: string;
  folder: string;
  hasCounts: boolean;
}

interface ServerState {
  version: number;
  folder: string;
  name: string;
  baseModel: string | null;
  classes: ClassInfo[];
  images: number;
  labelled: number;
  complete: number;
  imported: number;
  undo: string | null;
  redo: string | null;
  notices: string[];
  image: ImageState | null;
  model: {
    activity: "starting" | "learning" | "improving" | "searching" | "idle" | "failed";
    error: string | null;
    canPropose: boolean;
    searched: number;
    unreadable: number;
  };
  training: {
    state: "none" | "running" | "finished" | "cancelled" | "failed";
    progress: { title: string; done: number; total: number; error: string | null };
    started: number;
    model: string | null;
  };
}

type ViewName = "label" | "review" | "train";
type Child = Node | string | number | null | undefined | false;
